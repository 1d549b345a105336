kvrelay_test(kv DEPS kvrelay_kv rapidcheck)
