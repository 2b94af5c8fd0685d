"""Records a trace: its events, steps and rows, and the lines of code behind them."""
