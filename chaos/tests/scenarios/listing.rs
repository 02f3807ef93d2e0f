use dunlin_chaos::simulate;
use dunlin_placement::Listed;
use futures::{StreamExt, TryStreamExt, stream};

#[test]
fn a_listing_longer_than_a_page_shows_each_file_or_folder_once() {
    simulate(1, async |swarm| {
        let mut paths: Vec<_> = (0..1100).map(|number| format!("/big/{number:04}")).collect();
        paths.extend(["/big0", "/c/d"].map(String::from));
        let puts = stream::iter(&paths).map(|path| swarm.put(path, b""));
        puts.buffer_unordered(100).try_collect::<Vec<_>>().await?;

        let listed = swarm.list("/").await?;
        assert!(listed.iter().map(|(path, _)| path.as_str()).eq(&paths));
        let name = |listed| match listed {
            Listed::File(path, _) => path.to_string(),
            Listed::Folder(folder) => folder,
        };
        let top: Vec<_> = swarm.files().list("/", false).map_ok(name).try_collect().await?;
        assert_eq!(top, ["/big/", "/big0", "/c/"]);
        Ok(())
    });
}

#[test]
fn a_node_that_missed_writes_lists_them_the_moment_it_is_back() {
    simulate(3, async |swarm| {
        swarm.put("/gone", b"old").await?;
        swarm.isolate(&[0]);
        swarm.files().remove(&"/gone".parse()?).await?;
        swarm.put("/new", b"new").await?;
        swarm.heal();
        swarm.kill(1);
        let listed = swarm.via(0).list("/").await?;
        assert!(listed.iter().map(|(path, _)| path.as_str()).eq(["/new"]));
        Ok(())
    });
}
