kvrelay_library(kv
  SOURCES kv_cache.cc page_pool.cc prefix_index.cc
  DEPS kvrelay_base PkgConfig::xxhash)
