"""One module per API family. Each turns its wire format into calls on a `Call`."""
