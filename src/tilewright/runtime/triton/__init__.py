"""What every Triton op shares: the launch, kernel helpers, and the binding to torch."""
