# The libraries outside the core, cut down to the sources that make no gRPC call, so that sanitizers
# and fuzzers can run them. Each is built only if a test or a fuzzer links it.

# `folder` holds the SOURCES.
function(kvrelay_part name folder)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  list(TRANSFORM ARG_SOURCES PREPEND ${folder}/)
  kvrelay_library(${name} SOURCES ${ARG_SOURCES} DEPS ${ARG_DEPS})
  set_target_properties(kvrelay_${name} PROPERTIES EXCLUDE_FROM_ALL ON)
endfunction()

# The messages of kvrelay/v1/<name>.proto as `kvrelay_<name>_messages`.
function(kvrelay_messages name)
  set(root ${PROJECT_BINARY_DIR}/proto)
  file(MAKE_DIRECTORY ${root})
  add_custom_command(
    OUTPUT ${root}/kvrelay/v1/${name}.pb.cc ${root}/kvrelay/v1/${name}.pb.h
    COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto --cpp_out=${root}
            kvrelay/v1/${name}.proto
    DEPENDS proto/kvrelay/v1/${name}.proto)
  kvrelay_part(${name}_messages ${root}/kvrelay/v1
    SOURCES ${name}.pb.cc DEPS protobuf::libprotobuf ${ARGN})
  target_include_directories(kvrelay_${name}_messages SYSTEM PUBLIC ${root})
  target_compile_options(kvrelay_${name}_messages PRIVATE -w -O0)
endfunction()

kvrelay_messages(kv_state)
kvrelay_messages(prefill kvrelay_kv_state_messages)
kvrelay_messages(inference kvrelay_kv_state_messages)

kvrelay_part(rpc common/rpc
  SOURCES convert.cc state_proto.cc
  DEPS kvrelay_kv_state_messages kvrelay_state kvrelay_text PkgConfig::grpc)
kvrelay_part(http common/rpc
  SOURCES address.cc http_connection.cc http_errors.cc http_server.cc listener.cc url.cc
  DEPS kvrelay_text Boost::headers OpenSSL::SSL)
if(KVRELAY_SANITIZE STREQUAL "thread")
  # GCC warns of every fence in Asio.
  target_compile_options(kvrelay_http PRIVATE -Wno-tsan)
endif()
kvrelay_part(transfer common/transfer
  SOURCES link_hub.cc link_receiver.cc link_sender.cc link_table.cc link_thread.cc protocol.cc
          receiver.cc sender.cc staging.cc
  DEPS kvrelay_engine kvrelay_prefill_messages kvrelay_rpc)
kvrelay_part(decode_service decode_service
  SOURCES generation_proto.cc openai/fields.cc openai/messages.cc openai/requests.cc
          prompt_encoder.cc
  DEPS kvrelay_engine kvrelay_inference_messages kvrelay_template)
kvrelay_part(load bench/load
  SOURCES csv.cc json_lines.cc timestamps.cc trace.cc ../../client/command/input.cc
  DEPS kvrelay_base absl::time PkgConfig::utf8proc)
