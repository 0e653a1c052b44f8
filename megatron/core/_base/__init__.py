"""What everything else builds on: options, errors, the device, randomness, sharding records and phases."""
