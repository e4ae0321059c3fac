"""`--numbers`: sketch what goes into and out of each launch, and measure how far rounding moves it."""
