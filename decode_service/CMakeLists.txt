kvrelay_library(decode_service
  SOURCES chat_layout.cc decode_role.cc generate_call.cc generation_config.cc generation_proto.cc
          interaction.cc interaction_output.cc prompt_encoder.cc remote_prefill.cc session_chat.cc
          session_proto.cc session_service.cc session_transfer.cc turn.cc
  DEPS kvrelay_sessions kvrelay_template kvrelay_transfer kvrelay_worker)
add_subdirectory(fleet)
add_subdirectory(openai)
kvrelay_program(kvrelay-decode SOURCES main.cc DEPS kvrelay_decode_service)
