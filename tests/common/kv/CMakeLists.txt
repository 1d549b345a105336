kvrelay_test(kv SOURCES kv_cache_test.cc random_test.cc DEPS kvrelay_kv rapidcheck)
