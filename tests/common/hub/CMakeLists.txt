kvrelay_test(hub DEPS kvrelay_hub kvrelay_test_gguf OpenSSL::Crypto)
