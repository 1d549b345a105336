kvrelay_test(hub DEPS kvrelay_hub OpenSSL::Crypto)
