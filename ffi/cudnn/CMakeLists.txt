# No CUDA toolkit is needed: api.h declares what is used, and the libraries load at first use.
jax_rnn_add_library(cudnn api.cc handlers.cc handles.cc passes.cc plan.cc)
target_link_libraries(jax_rnn_cudnn PRIVATE ${CMAKE_DL_LIBS})
