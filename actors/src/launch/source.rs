//! Writes the CUDA C of a `kernel!` around its body.

use std::alloc::Layout;
use std::fmt;

use super::Scalar;
use crate::{Error, ErrorKind, Result};

const PRELUDE: &str = include_str!("prelude.cuh");

/// How a parameter is passed.
#[derive(Clone, Copy, Debug)]
pub enum Passing {
    /// A value.
    Scalar,
    /// A buffer that is read.
    Const,
    /// A buffer that is written.
    Mut,
}

/// One parameter of a kernel.
#[derive(Clone, Copy, Debug)]
pub struct Parameter {
    name: &'static str,
    passing: Passing,
    cuda_type: &'static str,
    layout: Layout,
}

impl Parameter {
    /// A value of type `T`, or a buffer of them.
    pub fn of<T: Scalar>(name: &'static str, passing: Passing) -> Self {
        Self { name: plain(name), passing, cuda_type: T::CUDA_TYPE, layout: Layout::new::<T>() }
    }
}

/// One kernel, for one choice of its generic types.
#[derive(Clone, Debug)]
pub struct Source {
    /// The function's name in Rust.
    pub name: &'static str,
    /// Each generic type's name, and its type in CUDA C.
    pub generics: Vec<(&'static str, &'static str)>,
    /// In the order of the signature.
    pub parameters: Vec<Parameter>,
    /// Shared definitions.
    pub uses: Vec<&'static str>,
    /// The statements.
    pub body: &'static str,
}

/// A Rust name without its `r#`.
fn plain(name: &str) -> &str {
    name.trim_start_matches("r#")
}

impl Source {
    /// Prefixed, so that a kernel may be called `exp` or `min`.
    pub(super) fn symbol(&self) -> String {
        format!("fencework_kernel_{}", plain(self.name))
    }

    /// `Element` is a safe trait, so its name for a type must not bring code or a reference into
    /// a kernel that someone else has vouched for.
    pub(super) fn check_type_names(&self) -> Result<()> {
        let is_plain = |sign: char| sign.is_alphanumeric() || "_ :<>,*".contains(sign);
        let generics = self.generics.iter().map(|&(_, cuda_type)| cuda_type);
        let mut names = generics.chain(self.parameters.iter().map(|parameter| parameter.cuda_type));
        match names.find(|name| !name.chars().all(is_plain)) {
            None => Ok(()),
            Some(name) => Err(Error::new(
                ErrorKind::Compile,
                format_args!(
                    "`{}` has an element whose `CUDA_TYPE`, {name:?}, is not a type's name",
                    self.name
                ),
            )),
        }
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, cuda_type, .. } = self;
        let constness = match self.passing {
            Passing::Scalar => return write!(f, "{cuda_type} {name}"),
            Passing::Const => "const ",
            Passing::Mut => "",
        };
        // Rust's borrows have ruled out aliasing.
        write!(f, "{constness}{cuda_type} *__restrict__ {name}, size_t {name}_len")
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = plain(self.name);
        f.write_str(PRELUDE)?;
        for (index, definitions) in self.uses.iter().enumerate() {
            writeln!(f, "#line 1 \"{name} uses[{index}]\"\n{definitions}")?;
        }
        // After the definitions, since a generic type may be a struct among them.
        for (generic, kind) in &self.generics {
            writeln!(f, "typedef {kind} {generic};")?;
        }
        let parameters: Vec<_> = self.parameters.iter().map(Parameter::to_string).collect();
        writeln!(f, "#line 1 \"{name} signature\"")?;
        // `Element` is a safe trait, so its word for a type is not taken on trust.
        for Parameter { cuda_type, layout, .. } in &self.parameters {
            let (size, align) = (layout.size(), layout.align());
            writeln!(
                f,
                "static_assert(sizeof({cuda_type}) == {size} && alignof({cuda_type}) <= {align}, \"laid out differently in Rust\");"
            )?;
        }
        writeln!(
            f,
            "extern \"C\" __global__ void {}({}) {{",
            self.symbol(),
            parameters.join(", ")
        )?;
        writeln!(f, "[[maybe_unused]] const size_t tid = fencework_tid();")?;
        writeln!(f, "#line 1 \"{name}\"\n{}\n}}", self.body)
    }
}
