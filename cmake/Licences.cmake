# Installs the licences of the code that is compiled into the programs. Those of xgrammar and
# FlashInfer are in the file `copyright`, which their own folders write.

install(FILES ${PROJECT_BINARY_DIR}/copyright DESTINATION ${CMAKE_INSTALL_DOCDIR}
        COMPONENT programs)

# Installs, as licences/`name`, the first file that matches one of the patterns that follow. If
# there is none, as outside Debian and Ubuntu, it adds `name` to `missing_licences`.
function(kvrelay_install_licence name)
  foreach(pattern ${ARGN})
    file(GLOB files ${pattern})
    if(files)
      list(GET files 0 file)
      file(REAL_PATH ${file} file)
      install(FILES ${file} DESTINATION ${CMAKE_INSTALL_DOCDIR}/licences RENAME ${name}
              COMPONENT programs)
      return()
    endif()
  endforeach()
  set(missing_licences ${missing_licences} ${name} PARENT_SCOPE)
endfunction()

set(docs /usr/share/doc)
set(boost libboost${Boost_VERSION_MAJOR}.${Boost_VERSION_MINOR}-dev)
kvrelay_install_licence(boost ${docs}/${boost}/copyright)
kvrelay_install_licence(cli11 ${docs}/libcli11-dev/copyright)
kvrelay_install_licence(grpc-proto ${docs}/grpc-proto/copyright)
kvrelay_install_licence(nlohmann-json ${docs}/nlohmann-json3-dev/copyright)
if(KVRELAY_HAS_CUDA)
  # The runtime is linked statically. The toolkit may come from NVIDIA's installer, its wheels, its
  # Debian packages or the distribution's.
  set(toolkit ${CUDAToolkit_BIN_DIR}/..)
  kvrelay_install_licence(cuda-runtime
    ${toolkit}/EULA.txt ${toolkit}/dist-info/nvidia_cuda_runtime-*/licenses/License.txt
    ${docs}/cuda-cudart-*/copyright ${docs}/nvidia-cuda-dev/copyright)
endif()

# `scripts/package portable` refuses to go on unless this file is empty.
file(WRITE ${PROJECT_BINARY_DIR}/missing-licences.txt "${missing_licences}")
