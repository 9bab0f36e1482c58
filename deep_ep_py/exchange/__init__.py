"""The protocol: sequence numbers, credits, deadlines and rounds. It knows no device and no transport."""
