"""What every layer uses: errors, secrets, phases, metrics and JSON logs."""
