# All but xgrammar and FlashInfer comes from the distribution; scripts/lib/packages.sh names the
# packages.

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

# CMake would also look beside the folders of PATH, where a conda environment has its own protobuf
# and Abseil, which do not mix with the distribution's. To use another set, name it in
# CMAKE_PREFIX_PATH.
set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH OFF)
find_package(absl REQUIRED)
find_package(Boost REQUIRED CONFIG)
find_package(CURL REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(spdlog REQUIRED)
pkg_check_modules(edit REQUIRED IMPORTED_TARGET libedit)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(zmq REQUIRED IMPORTED_TARGET libzmq)

# Current releases of protobuf and gRPC are found by their own package files: CMake's module misses
# the Abseil libraries that protobuf needs, and pkg-config takes minutes to walk them. Debian's older
# protobuf has no such file.
find_package(Protobuf CONFIG QUIET)
if(Protobuf_FOUND)
  find_package(gRPC CONFIG REQUIRED)
  add_library(PkgConfig::grpc ALIAS gRPC::grpc++)
else()
  find_package(Protobuf REQUIRED)
  pkg_check_modules(grpc REQUIRED IMPORTED_TARGET grpc++)
endif()

find_package(benchmark REQUIRED)
find_package(CLI11 REQUIRED)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)
find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto PATH_SUFFIXES share/grpc-proto REQUIRED)
find_library(GRPC_REFLECTION grpc++_reflection REQUIRED)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
unset(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH)

set(KVRELAY_HAS_CUDA OFF)
if(KVRELAY_CUDA)
  # One architecture, whose PTX serves the later ones. The preset `dist` names them all.
  set(CMAKE_CUDA_ARCHITECTURES "80;90a-real" CACHE STRING "GPU architectures")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    find_package(CUDAToolkit 12 QUIET)
  endif()
  if(CUDAToolkit_FOUND AND TARGET CUDA::cublas)
    enable_language(CUDA)
    # CMake knows this flag only from 3.25.2.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA_STANDARD 20)
    set(KVRELAY_HAS_CUDA ON)
    find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  endif()
endif()

if(KVRELAY_TESTS)
  find_package(GTest REQUIRED)
  find_package(rapidcheck REQUIRED)
  include(GoogleTest)
endif()
