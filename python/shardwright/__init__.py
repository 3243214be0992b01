"""Write a PyTorch model for one device, run it on N."""
