"""What Airbyte says about a job, and the verdict on each output. Pure."""
