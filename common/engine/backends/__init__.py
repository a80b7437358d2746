"""What a model runs on: a device, and operators. reference/ defines the operators; cpu/ and cuda/ make them fast."""
