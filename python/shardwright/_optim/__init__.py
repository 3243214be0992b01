"""What an optimizer's step does beyond the operators that it calls."""
