"""Where stages run: worker processes, devices and Ray."""
