"""What users are shown and handed: progress, reasons for missing files, and their arrays."""
