kvrelay_library(prefill_service DEPS kvrelay_transfer kvrelay_worker)
kvrelay_program(kvrelay-prefill SOURCES main.cc DEPS kvrelay_prefill_service)
