"""Install what the demo needs into `.venv`, then run a graph that pauses and resumes in a new process."""

from bootstrap import install, run

if __name__ == "__main__":
    install("--editable", ".", "langgraph>=1.0")
    run("examples/pause_and_resume.py")
