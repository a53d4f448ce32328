"""What a kernel is: key, contract, geometry, variants and errors. No files, network or devices."""
