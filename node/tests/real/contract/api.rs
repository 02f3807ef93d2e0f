//! The library's declarations, read from its source, since rustdoc's JSON needs a nightly compiler.

use std::{collections::BTreeSet, fs, path::Path};

use expect_test::expect_file;
use syn::{Attribute, Fields, ImplItem, Item, Type, UseTree, Visibility, parse_quote};
use walkdir::WalkDir;

/// What the library re-exports from a layer below, and where that is declared.
const BORROWED: [&str; 2] =
    ["../jobs/query/src/cell/value.rs", "../jobs/query/src/user/registry.rs"];

fn parse(path: &Path) -> Vec<Item> {
    syn::parse_file(&fs::read_to_string(path).unwrap()).unwrap().items
}

fn print(item: Item) -> String {
    let mut file: syn::File = parse_quote!();
    file.items.push(item);
    prettyplease::unparse(&file)
}

fn imported(tree: &UseTree) -> Vec<String> {
    match tree {
        UseTree::Path(path) => imported(&path.tree),
        UseTree::Group(group) => group.items.iter().flat_map(imported).collect(),
        UseTree::Name(name) => vec![name.ident.to_string()],
        UseTree::Rename(name) => vec![name.rename.to_string()],
        UseTree::Glob(_) => Vec::new(),
    }
}

/// Drops the prose. Returns whether it is for users.
fn is_shown(visibility: &Visibility, attributes: &mut Vec<Attribute>) -> bool {
    let is_hidden =
        attributes.iter().any(|it| it.path().is_ident("doc") && it.meta.require_list().is_ok());
    attributes.retain(|it| {
        ["cfg", "derive", "non_exhaustive"].iter().any(|name| it.path().is_ident(name))
    });
    matches!(visibility, Visibility::Public(_)) && !is_hidden
}

/// An item as users see it, with the name of the type that it is about.
fn outline(mut item: Item) -> Option<(String, Item)> {
    let public = parse_quote!(pub);
    let name = match &mut item {
        Item::Type(it) => is_shown(&it.vis, &mut it.attrs).then_some(&it.ident)?,
        Item::Struct(it) => {
            let shown = it
                .fields
                .iter_mut()
                .filter_map(|it| is_shown(&it.vis, &mut it.attrs).then(|| it.clone()));
            let shown = Vec::from_iter(shown);
            it.fields = match shown.first() {
                Some(first) if first.ident.is_none() => {
                    Fields::Unnamed(parse_quote!((#(#shown),*)))
                }
                _ => Fields::Named(parse_quote!({ #(#shown),* })),
            };
            is_shown(&it.vis, &mut it.attrs).then_some(&it.ident)?
        }
        Item::Enum(it) => {
            for variant in &mut it.variants {
                is_shown(&public, &mut variant.attrs);
                variant.fields.iter_mut().for_each(|it| it.attrs.clear());
            }
            is_shown(&it.vis, &mut it.attrs).then_some(&it.ident)?
        }
        Item::Impl(it) => {
            is_shown(&public, &mut it.attrs);
            it.items.retain_mut(|it| match it {
                ImplItem::Fn(it) => {
                    it.block.stmts.clear();
                    is_shown(&it.vis, &mut it.attrs)
                }
                ImplItem::Const(it) => {
                    it.expr = parse_quote!(_);
                    is_shown(&it.vis, &mut it.attrs)
                }
                _ => true,
            });
            let Type::Path(about) = &*it.self_ty else { return None };
            let is_empty = it.trait_.is_none() && it.items.is_empty();
            &about.path.segments.first().filter(|_| !is_empty)?.ident
        }
        _ => return None,
    };
    Some((name.to_string(), item))
}

#[test]
fn the_library_declares_what_it_did_and_names_no_type_of_a_layer_below() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (mut exported, mut declarations) = (BTreeSet::new(), BTreeSet::new());
    for item in parse(&root.join("src/lib.rs")) {
        if let Item::Use(it) = item {
            exported.extend(imported(&it.tree));
        }
    }
    let mut leaks = String::new();
    // The gateways have names of their own, such as `Part`.
    let is_private = |it: &Path| {
        it.ends_with("bin") || it.parent().unwrap().ends_with("gateway") && !it.ends_with("mod.rs")
    };
    let files =
        WalkDir::new(root.join("src")).into_iter().filter_entry(|it| !is_private(it.path()));
    let files = files.map(|it| it.unwrap().into_path()).filter(|it| it.is_file());
    for file in files.chain(BORROWED.map(|it| root.join(it))) {
        let (items, mut internal) = (parse(&file), BTreeSet::new());
        for item in &items {
            if let Item::Use(syn::ItemUse { tree: tree @ UseTree::Path(path), .. }) = item
                && path.ident.to_string().starts_with("dunlin_")
            {
                internal.extend(
                    imported(tree).into_iter().filter(|it| it != "self" && !exported.contains(it)),
                );
            }
        }
        let own_traits = items.iter().filter_map(|it| match it {
            Item::Trait(it) if !exported.contains(&it.ident.to_string()) => Some(it.ident.clone()),
            _ => None,
        });
        let own_traits = Vec::from_iter(own_traits.map(|it| format!(" {it}<")));
        for (name, item) in
            items.into_iter().filter_map(outline).filter(|it| exported.contains(&it.0))
        {
            let text = print(item).replace(" {}\n", ";\n");
            if text.starts_with("impl") && own_traits.iter().any(|it| text.contains(it)) {
                continue;
            }
            let mut words = text.split(|it: char| !it.is_alphanumeric() && it != '_');
            let is_variant = |word: &str| text.contains(&format!("\n    {word}"));
            let leak = words
                .find(|it| it.starts_with("dunlin_") || internal.contains(*it) && !is_variant(it));
            leaks.extend(leak.map(|it| format!("{it} in {}:\n{text}", file.display())));
            declarations.insert((name, text.contains("impl"), text));
        }
    }
    assert!(leaks.is_empty(), "{leaks}");
    let declared = BTreeSet::from_iter(declarations.iter().map(|it| it.0.clone()));
    let others =
        Vec::from_iter(exported.difference(&declared).map(|it| format!("pub use {it};\n")));
    let text = others.concat() + &String::from_iter(declarations.into_iter().map(|it| it.2));
    expect_file!["api.txt"].assert_eq(&text);
}

#[test]
fn handles_can_be_kept_by_any_thread() {
    use dunlin::*;
    fn shared<T: Send + Sync + Unpin + 'static>() {}
    fn sent<T: Send + 'static>() {}
    shared::<(Peer, Builder, Files, Reader, Jobs, Keys, Dataframe, Stream, Pusher, Batch, Error)>();
    shared::<Parser>();
    sent::<(Writer, Job, Answer, Watch, Transaction, Gateways)>();
}

/// The snapshot sees neither those that macros write nor those for other crates' types.
#[test]
fn conversions_stay() {
    use dunlin::{Error, ErrorKind, Value};
    let numbers = [Value::from(1_i32), 1_u32.into(), 1_i64.into(), 1_u64.into(), 1.0.into()];
    assert!(numbers.iter().all(|it| it.as_f64() == Some(1.0)));
    let texts = [Value::from("a"), String::from("a").into(), (&String::from("a")).into()];
    assert!(texts.iter().all(|it| it.as_str() == Some("a")));
    assert_eq!(Value::from(true).as_bool(), Some(true));
    assert_eq!(std::io::Error::from(Error::new(ErrorKind::Other, "why")).to_string(), "why");
}
