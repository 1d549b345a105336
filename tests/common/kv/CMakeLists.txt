kvrelay_test(kv DEPS kvrelay_cpu kvrelay_kv rapidcheck)
