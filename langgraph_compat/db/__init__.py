"""What the backends share: connections, transactions, retries, errors, the tables and common statements."""
