add_subdirectory(template)
