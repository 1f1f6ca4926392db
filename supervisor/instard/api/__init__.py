"""One function for each RPC method. Each checks the call, calls down, and shapes the reply."""
