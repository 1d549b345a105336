kvrelay_library(decode_service
  SOURCES decode_role.cc generate_call.cc generation_proto.cc prompt_encoder.cc remote_prefill.cc
  DEPS kvrelay_template kvrelay_transfer kvrelay_worker)
kvrelay_program(kvrelay-decode SOURCES main.cc DEPS kvrelay_decode_service)
