"""Time-series forecasting of tables. docs/forecasting.md describes the method."""
