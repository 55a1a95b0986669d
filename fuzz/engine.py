"""One target under libFuzzer, which ends the process. The arguments after the target's name are libFuzzer's."""

import sys

import atheris

if __name__ == "__main__":
    with atheris.instrument_imports(include=["langgraph_compat"]):
        from fuzz.targets import TARGETS

    atheris.Setup(sys.argv[1:], TARGETS[sys.argv[1]])
    atheris.Fuzz()
