"""What users write and read: annotations, the config file, events and errors."""
