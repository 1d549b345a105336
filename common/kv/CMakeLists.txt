kvrelay_library(kv SUBFOLDERS tiers DEPS kvrelay_format OpenSSL::Crypto PkgConfig::xxhash)
