"""Loads a job's record, asks the model, saves the result, and has the effects performed after the commit."""
