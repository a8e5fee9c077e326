cmake_minimum_required(VERSION 3.22)
project(onnxruntime_ep_amx LANGUAGES CXX)
