"""What a kernel is: key, contract, geometry, variants and errors. It opens no registry, socket or device."""
