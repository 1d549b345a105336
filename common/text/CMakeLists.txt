kvrelay_library(text SUBFOLDERS pipeline DEPS kvrelay_base)
target_link_libraries(kvrelay_text PRIVATE absl::flat_hash_map PkgConfig::pcre2 PkgConfig::utf8proc)

add_subdirectory(template)
