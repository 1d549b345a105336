set(generated_dir ${CMAKE_CURRENT_BINARY_DIR})
set(generated)

# Adds the C++ for <root>/<stem>.proto to `generated`.
function(kvrelay_generate root stem)
  set(outputs .pb.cc .pb.h .grpc.pb.cc .grpc.pb.h)
  list(TRANSFORM outputs PREPEND ${generated_dir}/${stem})
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc -I ${root} --cpp_out=${generated_dir} --grpc_out=${generated_dir}
            --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${stem}.proto
    DEPENDS ${root}/${stem}.proto
    COMMENT "Generating ${stem}.pb.cc")
  set(generated ${generated} ${outputs} PARENT_SCOPE)
endfunction()

foreach(name inference kv_state peer prefill session)
  kvrelay_generate(${CMAKE_CURRENT_SOURCE_DIR} kvrelay/v1/${name})
endforeach()
kvrelay_generate(${GRPC_PROTO_DIR} grpc/health/v1/health)
add_custom_target(kvrelay_proto_sources DEPENDS ${generated})

# kv_state.proto has no service, and gRPC serves health itself.
list(FILTER generated EXCLUDE REGEX "(kv_state|health)\\.grpc")
kvrelay_library(proto SOURCES ${generated} DEPS PkgConfig::grpc protobuf::libprotobuf)
add_dependencies(kvrelay_proto kvrelay_proto_sources)
target_include_directories(kvrelay_proto SYSTEM PUBLIC ${generated_dir})
target_compile_options(kvrelay_proto PRIVATE -w)
# The stubs only pass calls on, and their templates take long to optimise.
list(FILTER generated INCLUDE REGEX "\\.grpc\\.pb\\.cc$")
set_source_files_properties(${generated} PROPERTIES COMPILE_OPTIONS -O0)
# Generated files repeat their static names.
set_target_properties(kvrelay_proto PROPERTIES UNITY_BUILD OFF)
