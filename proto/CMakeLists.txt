set(generated_dir ${CMAKE_CURRENT_BINARY_DIR})
set(generated)
foreach(name inference kv_state prefill)
  set(stem ${generated_dir}/kvrelay/v1/${name})
  set(outputs ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated_dir}
            --grpc_out=${generated_dir} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN}
            kvrelay/v1/${name}.proto
    DEPENDS kvrelay/v1/${name}.proto
    COMMENT "Generating ${name}.pb.cc")
  list(APPEND generated ${outputs})
endforeach()
add_custom_target(kvrelay_proto_sources DEPENDS ${generated})

# kv_state.proto has no service.
list(FILTER generated EXCLUDE REGEX "kv_state\\.grpc")
kvrelay_library(proto SOURCES ${generated} DEPS PkgConfig::grpc protobuf::libprotobuf)
add_dependencies(kvrelay_proto kvrelay_proto_sources)
target_include_directories(kvrelay_proto SYSTEM PUBLIC ${generated_dir})
target_compile_options(kvrelay_proto PRIVATE -w)
