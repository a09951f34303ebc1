"""Where stages run: worker processes, devices, ranks and Ray."""
