kvrelay_library(kv
  SOURCES kv_block.cc kv_cache.cc page_pool.cc positions.cc prefix_index.cc
  DEPS kvrelay_base PkgConfig::xxhash)
