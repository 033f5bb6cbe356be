//! Making up values of any type that serde can read, until every variant of every enum has come.
//!
//! Each option is present, each list has one item, and no two numbers or texts in a value are
//! alike. So a field that is added, dropped, moved or narrowed changes how the value is encoded.

use std::{
    any::type_name,
    collections::{HashSet, VecDeque},
};

use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error as _, IntoDeserializer,
    MapAccess, SeqAccess, VariantAccess, Visitor, value::Error,
};

/// The variants to take, by the name of their enum. Of any other enum the first is taken.
type Choices = Vec<(&'static str, u32)>;

/// Remembers the enums that it has been through, so that each is covered once.
#[derive(Default)]
pub struct Maker {
    seen: HashSet<&'static str>,
    untried: VecDeque<Choices>,
    choices: Choices,
    count: u8,
}

impl Maker {
    pub fn specimens<T: DeserializeOwned>(&mut self) -> Vec<T> {
        self.untried.push_back(Choices::new());
        let mut made = Vec::new();
        while let Some(choices) = self.untried.pop_front() {
            (self.choices, self.count) = (choices, 0);
            made.push(T::deserialize(&mut *self).unwrap());
        }
        made
    }

    fn number(&mut self) -> u8 {
        self.count += 1;
        self.count
    }
}

macro_rules! plain {
    ($($method:ident $visit:ident |$number:ident| $value:expr;)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            let $number = self.number();
            visitor.$visit($value)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Maker {
    type Error = Error;

    plain! {
        deserialize_bool visit_bool |n| n.is_multiple_of(2);
        deserialize_u8 visit_u8 |n| n;
        deserialize_u16 visit_u16 |n| 1000 + u16::from(n);
        deserialize_u32 visit_u32 |n| 100_000 + u32::from(n);
        deserialize_u64 visit_u64 |n| 10_000_000_000 + u64::from(n);
        deserialize_i64 visit_i64 |n| -10_000_000_000 - i64::from(n);
        deserialize_str visit_string |n| format!("é{n}");
        deserialize_string visit_string |n| format!("é{n}");
        deserialize_bytes visit_byte_buf |n| vec![n, 255];
        deserialize_byte_buf visit_byte_buf |n| vec![n, 255];
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 f32 f64 char identifier ignored_any
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom(format!("there is no specimen of {} yet", type_name::<V::Value>())))
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(1, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(Items { maker: self, left: 1 })
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(Items { maker: self, left: len })
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(fields.len(), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        // Unlike serde's name, this tells one `Result` from another.
        let name = type_name::<V::Value>();
        if self.seen.insert(name) {
            let others = 1..variants.len() as u32;
            self.untried.extend(others.map(|other| [&self.choices[..], &[(name, other)]].concat()));
        }
        let chosen = self.choices.iter().find(|(of, _)| *of == name).map_or(0, |choice| choice.1);
        visitor.visit_enum(Variant { maker: self, chosen })
    }
}

struct Items<'a> {
    maker: &'a mut Maker,
    left: usize,
}

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.maker).map(Some)
    }
}

impl<'de> MapAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(&mut *self.maker)
    }
}

struct Variant<'a> {
    maker: &'a mut Maker,
    chosen: u32,
}

impl<'de> EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        let number = IntoDeserializer::<Error>::into_deserializer(self.chosen);
        Ok((seed.deserialize(number)?, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.maker)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        self.maker.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.maker.deserialize_tuple(fields.len(), visitor)
    }
}
