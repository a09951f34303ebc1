load_from:
  - python_module:
      module_name: ton_assets.definitions
      location_name: ton
