"""sw.compile: its front ends, and the compiled functions behind them."""
