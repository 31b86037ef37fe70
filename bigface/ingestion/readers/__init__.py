"""The source formats. `dataset_reader` defines their interface, and `reader_registry` lists the implementations."""
