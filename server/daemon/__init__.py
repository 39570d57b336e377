"""The coordinator on a network: its folder, its certificates, its gateway and its processes."""
