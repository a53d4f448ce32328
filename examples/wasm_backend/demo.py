"""Builds wasm.kdx, with a saxpy in WebAssembly."""

import wasmtime

import kerndex

SAXPY = """
(module
  (memory (export "memory") 1)
  (func (export "saxpy") (param $x i32) (param $y i32) (param $n i32) (param $a f32)
    (block $done
      (loop $next
        (br_if $done (i32.eqz (local.get $n)))
        (f32.store (local.get $y)
          (f32.add (f32.load (local.get $y)) (f32.mul (local.get $a) (f32.load (local.get $x)))))
        (local.set $x (i32.add (local.get $x) (i32.const 4)))
        (local.set $y (i32.add (local.get $y) (i32.const 4)))
        (local.set $n (i32.sub (local.get $n) (i32.const 1)))
        (br $next)))))
"""

KERNEL = {
    "target": "demo.saxpy",
    "version": 1,
    "args": ["x: in f32[n]", "y: inout f32[n]", "n: u32", "a: f32"],
    "build": [{"format": "webassembly_module", "payload": wasmtime.wat2wasm(SAXPY), "entry": "saxpy"}],
}

if __name__ == "__main__":
    kerndex.build(KERNEL, "wasm.kdx")
