"""Few-shot prediction and forecasting on real tables."""
