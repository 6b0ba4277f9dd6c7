# No CUDA toolkit is needed: driver.h declares what is used, and NVRTC compiles kernel/ at run time.
# The library carries that folder's text, so that it always fits the handler.
set(entries "")
foreach(name arguments.h device.cuh numbers.cuh integers.cuh planes.cuh boxes.cuh tables.cuh
             products.cuh)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernel/${name})
  file(READ kernel/${name} text)
  string(APPEND entries "{\"${name}\", R\"header(${text})header\"},\n")
endforeach()
configure_file(headers.cc.in headers.cc @ONLY)

jax_rnn_add_library(cuda driver.cc handlers.cc modules.cc "${CMAKE_CURRENT_BINARY_DIR}/headers.cc")
target_link_libraries(jax_rnn_cuda PRIVATE ${CMAKE_DL_LIBS})
