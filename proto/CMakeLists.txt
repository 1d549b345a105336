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

foreach(name inference kv_state load peer prefill session)
  kvrelay_generate(${CMAKE_CURRENT_SOURCE_DIR} kvrelay/v1/${name})
endforeach()
kvrelay_generate(${GRPC_PROTO_DIR} grpc/health/v1/health)
add_custom_target(kvrelay_proto_sources DEPENDS ${generated})

set(messages ${generated})
list(FILTER messages EXCLUDE REGEX "\\.grpc\\.")
kvrelay_library(messages SOURCES ${messages} DEPS protobuf::libprotobuf)
# protoc gives the static variables of every file the same names.
set_target_properties(kvrelay_messages PROPERTIES UNITY_BUILD OFF)
target_include_directories(kvrelay_messages SYSTEM PUBLIC ${generated_dir})
target_compile_options(kvrelay_messages PRIVATE -w $<$<CONFIG:Release>:-O1>)
add_dependencies(kvrelay_messages kvrelay_proto_sources)

# kv_state.proto and load.proto have no service, and gRPC serves health itself.
set(stubs ${generated})
list(FILTER stubs INCLUDE REGEX "(inference|peer|prefill|session)\\.grpc\\.")
kvrelay_library(proto SOURCES ${stubs} DEPS kvrelay_messages PkgConfig::grpc)
# The stubs only pass calls on, and their templates take long to optimise.
target_compile_options(kvrelay_proto PRIVATE -w -O0)
add_dependencies(kvrelay_proto kvrelay_proto_sources)
