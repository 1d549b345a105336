kvrelay_test(hub SOURCES hub_test.cc mock_hub.cc DEPS kvrelay_hub OpenSSL::Crypto)
