"""Steps, and what they promise: true records, retries and the gate."""
