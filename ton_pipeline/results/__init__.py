"""What users read of the outputs: the warehouse, the report and the export."""
